{
  global: SluiceCudaPluginV1;
  local: *;
};
