"""Names the package that has a system library which the extension module cannot load."""

# Debian's name, and then Fedora's.
_PACKAGES = {
    "libhwloc.so": ("libhwloc15", "hwloc-libs"),
}


def explain(error: ImportError) -> ImportError:
    for library, (debian, fedora) in _PACKAGES.items():
        if library in str(error):
            return ImportError(f"lmngr needs a system library: {error}. Install {debian} on Debian or Ubuntu, or "
                               f"{fedora} on Fedora or RHEL.", name=error.name, path=error.path)
    return error
