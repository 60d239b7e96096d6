from centrifuge.cli._main import main

raise SystemExit(main())
