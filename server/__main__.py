from sightserve.server.cli import main

main()
