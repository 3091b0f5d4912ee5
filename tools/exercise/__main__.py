from tools.exercise import main

main()
