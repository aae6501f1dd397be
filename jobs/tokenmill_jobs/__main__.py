from tokenmill_jobs.cli import main

main()
