"""A model's files on this machine."""

from pathlib import Path

from turbo.errors import ModelError

TEMPLATES = "additional_chat_templates"  # the only subfolder that belongs to a model


class Source:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.names = {path.name for path in folder.iterdir()}
            self.names |= {f"{TEMPLATES}/{path.name}" for path in folder.glob(f"{TEMPLATES}/*.jinja")}
        except OSError as cause:
            raise ModelError(f"cannot read the folder {folder}: {cause.strerror}") from None

    def holds(self, name: str) -> bool:
        """Whether the file can be read with no download."""
        return (self.folder / name).exists()

    def fetch(self, name: str) -> Path:
        """Where the file is. Whoever opens it finds out if it is missing."""
        return self.folder / name

    def missing(self, what: str) -> ModelError:
        found = ", ".join(sorted(self.names)[:12]) + (", ..." if len(self.names) > 12 else "")
        return ModelError(f"{self.folder} has no {what}; it holds {found or 'nothing'}")
