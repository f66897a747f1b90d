"""`python -m jax_mxquant`."""

from jax_mxquant._cli.command import main

if __name__ == "__main__":
    main()
