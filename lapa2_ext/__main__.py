from lapa2_ext.cli.main import main

main()
