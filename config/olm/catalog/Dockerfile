# OLM runs the catalog as a pod, so build it for every architecture that the cluster has.
FROM quay.io/operator-framework/opm:v1.55.0
LABEL operators.operatorframework.io.index.configs.v1=/configs
COPY moorline /configs/moorline
ENTRYPOINT ["/bin/opm"]
CMD ["serve", "/configs"]
