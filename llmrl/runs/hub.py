"""Uploads a trained model to the Hugging Face Hub."""

from pathlib import Path

import httpx2
from huggingface_hub import HfApi

from llmrl.config import TrainingConfig
from llmrl.errors import RunError, UsageError
from llmrl.redaction import redacted

_FAILURES = (OSError, ValueError, httpx2.HTTPError)


class Repository:
    def __init__(self, config: TrainingConfig, token: str | None = None) -> None:
        """Without `token`, the hub's client finds the user's own."""
        redacted({"token": token})  # From here on, no message shows it.
        self.name = config.hub_model_id or Path(config.output_dir).resolve().name
        self._private, self._token = config.hub_private_repo, token

    def create(self) -> str:
        """Returns its full name. One that exists stays as it is."""
        try:
            return HfApi(token=self._token).create_repo(self.name, private=self._private, exist_ok=True).repo_id
        except _FAILURES as error:
            raise UsageError(
                f"Cannot open {self.name} on the hub. Check hub_model_id, and log in with `hf auth login` or HF_TOKEN "
                f"with a token that may write. ({error})"
            ) from error

    def upload(self, folder: Path, message: str) -> str:
        """Returns the commit's address."""
        try:
            api = HfApi(token=self._token)
            # An earlier upload may have split its weights differently, and a reader could take those files for ours.
            stale = [
                f"{stem}*.safetensors*" for stem in ("model", "critic") if any(folder.glob(f"{stem}*.safetensors"))
            ]
            return api.upload_folder(
                repo_id=self.name, folder_path=folder, commit_message=message, delete_patterns=stale
            ).commit_url
        except _FAILURES as error:
            raise RunError(
                f"Cannot upload to {self.name}: {str(error).rstrip('.')}. The model is safe, and "
                f"`hf upload {self.name} {folder}` tries again."
            ) from error
