"""Python runs this as it starts, in the children of a process that has the stand-in."""

from tests.standin import install

install()
