from modelpool.service.cli import main

main()
