from poolsmith.cli.main import main

main()
