from fedduet.cli import main

main()
