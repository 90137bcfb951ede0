# kubectl apply -k deploy/kubernetes, once the two images are in your registry. docs/fleet.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tunefarm
resources:
  - tracker.yaml
  - agents.yaml
images:
  - name: tunefarm-tracker
    newName: registry.example.com/tunefarm-tracker
  - name: tunefarm-agent
    newName: registry.example.com/tunefarm-agent
