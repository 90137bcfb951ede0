from tunefarm.cli.main import main

main()
