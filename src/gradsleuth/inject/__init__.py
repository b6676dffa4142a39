"""This folder goes on the watched command's `sys.path`, so it must hold no module but `sitecustomize`.

PYTHONPATH puts it there. A launch script may replace that variable, so `gradsleuth.pth`, which is installed into
`site-packages`, also puts it there whenever GRADSLEUTH_INJECT names it.
"""
