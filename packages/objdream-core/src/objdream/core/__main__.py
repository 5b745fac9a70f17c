from objdream.core.cli import main

main(prog_name="objdream")
