from vllm_kiln.cli.main import main

main()
