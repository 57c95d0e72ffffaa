from splitaudit.cli.main import main

main()
