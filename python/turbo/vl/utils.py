"""Where LMDeploy's examples import the names from."""

from turbo.vl import encode_image_base64, load_image

__all__ = ["encode_image_base64", "load_image"]
