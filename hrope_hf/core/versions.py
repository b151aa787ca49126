"""The versions that a record names."""

from importlib import metadata

PACKAGES = ("hrope-hf", "torch", "transformers", "tokenizers", "datasets", "accelerate", "numpy", "scipy")


def package_versions() -> dict[str, str]:
    """The installed versions of the packages that a figure may depend on."""
    versions = {}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "unknown"
    return versions
