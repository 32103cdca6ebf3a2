from tailrace_tools.cli import main

main()
