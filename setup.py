"""Maps kernels/ and csrc/ into the package. The wheel is pure Python: csrc/ is compiled on first use."""

from setuptools import find_namespace_packages, find_packages, setup

# A top-level `kernels` package would shadow Hugging Face's, which transformers imports.
MAPPED = {"centrifuge.kernels": "kernels", "centrifuge.csrc": "csrc"}

packages = find_packages(include=["centrifuge*"], exclude=[f"{name}*" for name in MAPPED])
for name, folder in MAPPED.items():
    packages += [name, *(f"{name}.{child}" for child in find_namespace_packages(folder, exclude=["*__pycache__"]))]

setup(packages=packages, package_dir=MAPPED, package_data={"": ["*.cpp", "*.cu", "*.h", "*.json", "py.typed"]})
