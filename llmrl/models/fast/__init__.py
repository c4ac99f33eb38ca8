"""Stand-ins that compute what a model's own modules do, with less work or memory."""
