"""``python -m evseg``, which is also how ``torchrun`` starts the command."""

from evseg.cli import main

raise SystemExit(main())
