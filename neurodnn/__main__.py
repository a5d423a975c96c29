from neurodnn.cli import main

main()
