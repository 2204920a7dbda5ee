name: Garnet
