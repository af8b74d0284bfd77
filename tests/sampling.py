"""A pytest plugin for slow machines: `--every 8` runs an eighth of the tests, of all kinds."""

import zlib


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run one test in about N")


def pytest_collection_modifyitems(config, items):
    # By name and not by place, since a stride could keep in step with a test's parameters.
    every = config.getoption("every")
    left_out = {item for item in items if zlib.crc32(item.nodeid.encode()) % every}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
