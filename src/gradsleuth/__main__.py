"""`python -m gradsleuth`."""

import os
import sys

if __name__ == "__main__":
    # Python has put the working directory first, where a file of the user's could stand in for a package of ours.
    sys.path.sort(key=lambda entry: entry == os.getcwd())

    from gradsleuth.cli.main import main

    main()
