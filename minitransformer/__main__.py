from minitransformer.cli.app import main

main()
