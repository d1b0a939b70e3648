import sys

from classifiers.cli import main
from tests.standin import install

install()
sys.exit(main())
