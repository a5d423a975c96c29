#!/bin/sh
# From a model file and its weights to a verified Lava export, on the command line. It writes to the working folder.
set -eu
examples=$(dirname "$0")

# Plain PyTorch, which leaves digits.pt and digits.npz.
python "$examples/digits_model.py"

neurodnn inspect "$examples/digits_model.py:Net" --data digits.npz
neurodnn convert "$examples/digits_model.py:Net" --weights digits.pt --data digits.npz --mean 0.3 --std 0.4 -o digits.snn
neurodnn simulate digits.snn --data digits.npz --min-accuracy 0.9
neurodnn export digits.snn --format lava -o lava
neurodnn verify lava --data digits.npz --samples 4
