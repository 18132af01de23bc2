# Make the namespace and the secrets, and then apply this folder:
#
#     kubectl create namespace kvconn
#     kubectl -n kvconn create secret generic kvconn \
#       --from-literal=secret="$(openssl rand -hex 32)" \
#       --from-literal=admin-key="$(openssl rand -hex 32)"
#     kubectl apply -k examples/deploy/kubernetes
#
# docs/operations.md explains the timings, and says how far these files have been tested.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvconn # ../prometheus/prometheus.yml names it too.
resources:
  - prefillers.yaml
  - decoders.yaml
  - proxy.yaml
images:
  - name: kvconn
    newName: registry.example.com/kvconn # Where you have pushed the image of ../Dockerfile.
    newTag: 0.1.0
