"""`python -m hrope_hf`, which is how torchrun and accelerate start a command."""

from _hrope_launcher import main

if __name__ == "__main__":
    raise SystemExit(main())
