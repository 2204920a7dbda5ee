# PI control with a derivative term that opposes a rising cost.
name: pid
kp: 0.1
ki: 0.003
kd: 0.05
