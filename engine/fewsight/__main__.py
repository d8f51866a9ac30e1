from fewsight.cli import main

main()
