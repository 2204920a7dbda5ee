name: ChainWalk
