"""The layers override methods that Megatron changes from one release to the next."""

RELEASE = "0.21"


def check_release() -> None:
    from megatron.core import __version__

    if not __version__.startswith(f"{RELEASE}."):
        raise ValueError(f"deltarelay.megatron: megatron-core must be release {RELEASE}, got {__version__}")
