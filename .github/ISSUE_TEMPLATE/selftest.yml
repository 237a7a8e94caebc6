name: Selftest report
description: Tell us how hipfind does on your GPU. A report that passes is as useful as one that fails.
title: "Selftest on "
labels: [selftest]
body:
  - type: markdown
    attributes:
      value: Run `hipfind selftest` in the environment that has your PyTorch, while nothing else uses the GPU.
  - type: input
    id: card
    attributes:
      label: Card
      placeholder: Radeon RX 9070 XT
    validations:
      required: true
  - type: textarea
    id: table
    attributes:
      label: What it printed
      description: Paste the table at the end, or the error.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: The report
      description: >-
        Drop `hipfind-selftest.json` here. It is written even if the GPU does not open. It holds versions, paths and
        ROCm's variables, but no token or password.
    validations:
      required: true
  - type: textarea
    id: notes
    attributes:
      label: Anything else
      description: Does the card also drive a display? Was this in a container or under WSL? Did the GPU reset?
