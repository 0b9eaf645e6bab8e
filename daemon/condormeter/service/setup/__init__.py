"""`condormeter setup`. The two links make the files that it installs a part of the wheel."""
