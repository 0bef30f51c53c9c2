"""What every `import torch` runs. It is outside the package lmngr so that it loads nothing unless it is asked to."""
import os


def autoload() -> None:
    value = os.environ.get("LMNGR_REPLACE_GLOO", "").strip().lower()
    if value in ("", "0", "no", "off", "false", "n"):
        return
    if value not in ("1", "yes", "on", "true", "y"):
        raise ValueError(f'LMNGR_REPLACE_GLOO is "{value}"; set it to 0 or 1')
    import torch.distributed as dist
    if dist.is_available() and dist.is_gloo_available():
        from .gloo import replace
        replace()
