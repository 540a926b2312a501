FROM quay.io/operator-framework/opm:latest
LABEL operators.operatorframework.io.index.configs.v1=/configs
COPY moorline /configs/moorline
ENTRYPOINT ["/bin/opm"]
CMD ["serve", "/configs"]
