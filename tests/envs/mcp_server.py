"""An MCP server over stdio, with one tool."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("adder")


@server.tool()
def add(a: int, b: int) -> str:
    """Adds."""
    return f"The sum is {a + b}."


if __name__ == "__main__":
    server.run()
