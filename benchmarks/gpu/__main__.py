from benchmarks.gpu.report import main

main()
