"""Where LMDeploy's examples import the name from."""

from turbo.text.images import IMAGE_TOKEN

__all__ = ["IMAGE_TOKEN"]
