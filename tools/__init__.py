"""Tools for working on densedemo. They run from a checkout, and are no part of the wheel."""
