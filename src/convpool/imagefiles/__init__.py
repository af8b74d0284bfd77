"""Image files to arrays and back, keeping every bit of depth, every page and the alpha channel."""

from convpool.imagefiles.formats import check_writable
from convpool.imagefiles.page import Page
from convpool.imagefiles.read import read_pages
from convpool.imagefiles.write import write_pages

__all__ = ["Page", "check_writable", "read_pages", "write_pages"]
