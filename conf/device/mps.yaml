# @package _global_
device: mps
