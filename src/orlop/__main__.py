from orlop.cli import main

main()
