"""`python -m jax_mxquant.selfcheck`."""

from jax_mxquant._cli.selfcheck import main

if __name__ == "__main__":
    main()
