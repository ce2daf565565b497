from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_ps")
