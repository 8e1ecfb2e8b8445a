from memkit.cli import main

raise SystemExit(main())
