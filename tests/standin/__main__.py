import sys

from tests.standin.build import build, unavailable

if sys.argv[1:] == ["--build"]:
    print(f"Not built: {reason}." if (reason := unavailable()) else f"The stand-in is in {build()}.")
