"""A file for each report. Its command, its page and its route are named after the file."""

from pkgutil import iter_modules

NAMES = [module.name for module in iter_modules(__path__)]
