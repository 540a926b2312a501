# Overrides some of the operator's flags, with no restart.
# `kubectl get moorlineconfig default -o yaml` shows the settings in effect, under status.effective.
apiVersion: moorline.dev/v1alpha1
kind: MoorlineConfig
metadata:
  name: default
spec:
  network:
    nonMasqueradeCIDRs: [192.168.0.0/16] # these destinations see the pods' own addresses
    leaseDuration: 1h # report a dead agent within the hour
